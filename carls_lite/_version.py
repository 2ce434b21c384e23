"""The release of carls-ops."""

VERSION = "0.1.0"
