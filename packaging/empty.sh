#!/bin/sh
# The installer of a package for a SoC that opwright does not know.
echo "This package is empty, as its SoC is not supported. Nothing was installed."
echo SUCCESS
