"""One job per command. The Python function, the CLI command and the widget all run the same generator."""
