from tests.scale import namespaces

# Ray and the S3 server would look for hosts outside. `test_isolated.py` runs these where there are none.
collect_ignore = [] if namespaces.inside() else ["isolated"]
