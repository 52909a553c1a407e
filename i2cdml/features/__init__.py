"""From an image to a bag of local features."""
