-- Adds what a web process saw fail to the log.

for _, failure in ipairs(args) do log_failure(failure) end
