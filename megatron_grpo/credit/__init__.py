"""Decide how much each episode and each token is to be reinforced. The learner knows no rewards."""
