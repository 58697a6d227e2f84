"""The last import of the ranks' server. A collection in a rank would otherwise copy all the memory that they share."""

import gc

gc.freeze()
