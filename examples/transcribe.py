"""Transcribes a WAV file with a Whisper model, stock and then patched. The default one was made with eSpeak NG."""

import sys
from pathlib import Path

import numpy as np
from scipy.io import wavfile
from scipy.signal import resample_poly
from transformers import AutoFeatureExtractor, AutoModelForSpeechSeq2Seq, pipeline

from common import argument_parser, compare, load


def read_audio(path: str, rate: int) -> np.ndarray:
    """One channel at `rate`, from -1 to 1."""
    try:
        own_rate, samples = wavfile.read(path)
    except (OSError, ValueError) as error:
        sys.exit(f"error: expected a WAV file, got {path!r}\n{error}")
    if not len(samples):
        sys.exit(f"error: expected a WAV file with sound in it, got {path!r}")
    mono = samples.reshape(len(samples), -1).mean(1, dtype=np.float32)
    mono = resample_poly(mono - mono.mean(), rate, own_rate)
    return mono / max(np.abs(mono).max(), 1e-6)


def main() -> None:
    parser = argument_parser(__doc__, "openai/whisper-tiny")
    parser.add_argument("--audio", default=str(Path(__file__).with_name("speech.wav")), help="a WAV file")
    args = parser.parse_args()
    model, tokenizer = load(AutoModelForSpeechSeq2Seq, args.model, args.dtype)
    features = AutoFeatureExtractor.from_pretrained(args.model)
    audio = read_audio(args.audio, features.sampling_rate)
    transcribe = pipeline(
        "automatic-speech-recognition", model, tokenizer=tokenizer, feature_extractor=features, device=model.device
    )

    def generate() -> str:
        chunks = transcribe(audio, return_timestamps=True)["chunks"]
        return " ".join(f"[{chunk['timestamp'][0]:.1f} s]{chunk['text']}" for chunk in chunks)

    compare(model, generate)


if __name__ == "__main__":
    main()
