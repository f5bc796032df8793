"""The checks of `smartmoe doctor`. Each yields findings about this rank."""
