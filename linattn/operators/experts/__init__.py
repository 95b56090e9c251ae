"""A mixture of experts: routing, the experts' MLPs and their weighted sum."""
