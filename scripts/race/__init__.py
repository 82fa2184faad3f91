"""Races whole models against llama.cpp and OpenVINO. ``scripts/race.sh`` runs it."""
