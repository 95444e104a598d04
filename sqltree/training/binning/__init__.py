"""Maps the values of each feature to order-preserving integer codes: SLIQ's presort."""
