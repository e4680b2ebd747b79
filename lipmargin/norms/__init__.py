"""The methods that give an estimate or an interval for an operator's spectral norm."""
