"""What a bias is about: one TOML file an attribute, and the twin texts made from it."""
