"""Explains the collectives of code that torch.compile made, in which neither modules nor DTensors remain.

`compilations` notes where each node of Dynamo's graph came from. `labels` carries that, and the placements,
to the nodes that AOTAutograd makes, and `inductor` on to lines of generated code and through the caches.
`patches` attaches the three to torch, and `rule` reads the labels when the code runs.
"""
