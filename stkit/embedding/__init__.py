"""The embedding on arrays: inputs, graph, views, encoder, losses, training and the decoder."""
