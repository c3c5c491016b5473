"""How a traced array behaves: operands, views, indexing, and the dispatch of calls to their traceable forms."""
