"""Running users' datasets and transforms under the contract of docs/own-data.md."""
