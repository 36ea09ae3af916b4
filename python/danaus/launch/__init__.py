"""`danaus launch`: a user's own training script, under supervision."""
