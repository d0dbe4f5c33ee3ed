"""`aiops demo`: a neural n-gram language model in NumPy, trained through real servers."""
