"""knn-lm serve: stores over HTTP, with a page that shows why each token was chosen."""
