"""Starting the runtime, entering and leaving its blocks, and answering what C++ asks."""
