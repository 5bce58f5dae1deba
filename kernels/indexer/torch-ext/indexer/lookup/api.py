# PLACEHOLDER
select_keys = None
select_paged_keys = None
