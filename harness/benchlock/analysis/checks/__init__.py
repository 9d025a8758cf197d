"""The checks that decide whether a cell's figures are true."""
