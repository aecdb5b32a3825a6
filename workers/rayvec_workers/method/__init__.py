"""The formulas: sampling, the Huffman tree, training examples, and the merge rule."""
