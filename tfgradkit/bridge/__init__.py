"""Between a framework's variables and the engine: the logic that both back ends share."""
