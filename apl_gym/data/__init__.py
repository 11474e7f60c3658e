"""Readers of users' files: lists of images, class names, descriptions and confusion matrices."""
