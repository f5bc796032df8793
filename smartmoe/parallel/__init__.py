"""What a training loop needs when each rank holds other experts: gradient reduction, clipping and loss scaling."""
