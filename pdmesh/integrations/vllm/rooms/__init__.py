"""Hand-offs whose two legs run at once, as a pdmesh node sends them. It does not import vLLM.

Nothing passes from one leg to the other. They share a *room*, a random name, and decode's has prefill's card.
"""
