"""Offer and load KV blocks under leases."""
