"""Trainer and Seq2SeqTrainer on a patched model, against the same run on the stock one."""

import pytest
import torch
import transformers

import tiny_models
from fastpatch import patch_model, patch_report, unpatch_model
from support import allowed_error, error, tiny

MODELS = {"t5": {"dropout_rate": 0.0, "decoder_start_token_id": 0}, "qwen3": {}}


def examples():
    """With a column that Trainer must drop by forward's signature, and unequal numbers of labels."""
    ids = torch.randint(tiny_models.FIRST_TOKEN, 200, (16, 12), generator=torch.Generator().manual_seed(0))
    labels = ids.masked_fill(torch.arange(12) < torch.arange(16)[:, None] % 7, -100)
    return [{"input_ids": x, "labels": y, "source": object()} for x, y in zip(ids, labels, strict=True)]


def trainer_for(model_type, device, folder, patch=None, fused_loss=False, **settings):
    model = tiny(model_type, **MODELS[model_type])
    if patch == "before":
        patch_model(model, fused_loss=fused_loss)
    arguments = transformers.Seq2SeqTrainingArguments(
        folder,
        use_cpu=device == "cpu",
        max_steps=4,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        optim="sgd",  # Adam would blow rounding errors up to whole steps
        learning_rate=0.1,
        logging_steps=1,
        save_steps=2,
        disable_tqdm=True,
        **settings,
    )
    cls = transformers.Seq2SeqTrainer if model.config.is_encoder_decoder else transformers.Trainer
    trainer = cls(model, arguments, train_dataset=examples(), eval_dataset=examples()[:4])
    if patch == "after":
        patch_model(model, fused_loss=fused_loss)
    return trainer


def trained(trainer, **options):
    """The losses, and how far each weight has moved."""
    before = {name: value.clone() for name, value in trainer.model.state_dict().items()}
    trainer.train(**options)
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    return losses, {name: value - before[name] for name, value in trainer.model.state_dict().items()}


def assert_alike(ours, stock):
    assert ours[0] == pytest.approx(stock[0], abs=1e-3)
    torch.testing.assert_close(ours[1], stock[1], atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("model_type", MODELS)
@pytest.mark.parametrize(
    ("patch", "fused_loss", "reentrant"), [("before", False, True), ("before", True, None), ("after", True, False)]
)
def test_training_resuming_and_predicting(device, tmp_path, model_type, patch, fused_loss, reentrant):
    settings = {
        "gradient_checkpointing": reentrant is not None,
        "gradient_checkpointing_kwargs": {"use_reentrant": reentrant},
        "predict_with_generate": model_type == "t5",
    }
    stock = trainer_for(model_type, device, tmp_path / "stock", **settings)
    ours, resumed = (trainer_for(model_type, device, tmp_path / x, patch, fused_loss, **settings) for x in "ab")
    expected = trained(stock)
    assert_alike(trained(ours), expected)
    kinds = {entry.kind for entry in patch_report(ours.model).patched}
    assert kinds >= {"rms_norm", "attention", "residual"} and ("loss" in kinds) == fused_loss

    checkpoint = str(tmp_path / "a" / "checkpoint-2")
    assert_alike(trained(resumed, resume_from_checkpoint=checkpoint), expected)
    in_stock = trainer_for(model_type, device, tmp_path / "c", **settings)
    assert_alike(trained(in_stock, resume_from_checkpoint=checkpoint), expected)

    predicted, wanted = (trainer.predict(examples()[:4]) for trainer in (ours, stock))
    torch.testing.assert_close(predicted.predictions, wanted.predictions, atol=1e-3, rtol=1e-3)
    assert predicted.metrics["test_loss"] == pytest.approx(wanted.metrics["test_loss"], abs=1e-4)


@pytest.mark.parametrize("model_type", MODELS)
@pytest.mark.parametrize("half", ["bf16", "fp16"])
def test_mixed_precision(device, tmp_path, model_type, half):
    if (device, half) == ("cpu", "fp16"):
        pytest.skip("Trainer takes fp16 on a GPU only")

    def moved(trainer):
        return torch.cat([change.flatten() for change in trained(trainer)[1].values()])

    exact = moved(trainer_for(model_type, device, tmp_path))
    stock = moved(trainer_for(model_type, device, tmp_path, **{half: True}))
    trainer = trainer_for(model_type, device, tmp_path, "before", True, **{half: True})
    precision = torch.bfloat16 if half == "bf16" else torch.float16
    assert error(moved(trainer), exact) <= allowed_error(error(stock, exact), precision)

    # accelerate's autocast wrapper now lies around ours, and stays.
    model, inputs = (
        trainer.model.train(),
        {name: examples()[0][name][None].to(device) for name in ("input_ids", "labels")},
    )
    assert model(**inputs).logits is None
    assert unpatch_model(model)(**inputs).logits.dtype is torch.float32
    assert patch_model(model, fused_loss=True)(**inputs).logits is None
    assert "loss" in {entry.kind for entry in patch_report(model).patched}
