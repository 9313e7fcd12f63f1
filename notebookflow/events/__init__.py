"""Event schemas and the codec between objects and Arrow. What goes in comes out, types included."""
