"""The elements that rules compile to. Each can run by itself or be fused with its neighbours."""
