-- Writes the results of stored requests, and then settles their entries, in one step.

--#include results.lua
--#include settle.lua
