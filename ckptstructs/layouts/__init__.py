"""How the weights of a Keras model lie in a torch `state_dict`. It needs neither library."""
