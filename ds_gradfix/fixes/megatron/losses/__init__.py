"""The weight of each loss: the model's, the routers' and multi-token prediction's."""
