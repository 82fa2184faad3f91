"""Times opwright beside torch, oneDNN and ggml. Start it with `scripts/peers.sh`."""
