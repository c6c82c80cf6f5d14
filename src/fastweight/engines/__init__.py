"""Private. Engines: `torch.library` operators and the back ends behind them."""
