"""From a trained model and its data to a `Report`."""
