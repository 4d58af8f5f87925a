"""What measured cells say about the parameters: likelihoods, fits and posteriors."""
