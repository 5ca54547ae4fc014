"""`ab.bounded`: plain JAX functions whose temporaries keep a budget."""
