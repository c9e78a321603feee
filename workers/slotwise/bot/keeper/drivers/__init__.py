"""The ways to start a command. `interface.py` says what each must do."""
