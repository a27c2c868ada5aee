"""Starting and supervising ranks on this host. Importing this package does not import torch."""
