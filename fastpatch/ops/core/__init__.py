"""What every op shares: dispatch, the CUDA library, argument checks and layouts."""
