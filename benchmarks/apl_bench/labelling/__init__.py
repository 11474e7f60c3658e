"""How well and how fast `apl label` works. docs/labelling.md has the method."""
