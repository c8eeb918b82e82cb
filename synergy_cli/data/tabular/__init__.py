"""Tables and arrays as model inputs."""
