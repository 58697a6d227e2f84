"""The gated delta net, a recurrent layer."""
