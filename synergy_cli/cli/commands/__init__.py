"""One module for each command. `main.create_app` registers its function `run_command`."""
