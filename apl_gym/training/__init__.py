"""The ways to train by gradient: plainly, or in spite of wrong labels."""
