"""Images: loading folders of them, encoding, augmenting and corrupting them."""
