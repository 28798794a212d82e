"""Acting and learning as one function that JAX can compile."""
