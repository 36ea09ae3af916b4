"""Versioned weights, which readers pull from their publishers through `danaus.rdma`.

    catalog = Catalog()                         # in the controller; send it to the others
    Publisher(catalog, model).publish(step)     # in each learner
    Subscriber(catalog, model).load()           # in each generator

A reader's model holds one whole version at all times, and a publisher never waits for a reader.
"""

from danaus.weights._catalog import Catalog
from danaus.weights._publisher import Publisher
from danaus.weights._subscriber import Subscriber

__all__ = ["Catalog", "Publisher", "Subscriber"]
