"""Networks written out as people write them, in torch and in Keras, with the mistakes that people make."""
