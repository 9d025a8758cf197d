"""The formulas that compute a cell's figures from its samples."""
