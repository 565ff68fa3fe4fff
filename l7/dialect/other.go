package dialect

// Other is any other OpenAI-compatible server, or one whose make is not known yet.
const Other Make = ""

var other = Dialect{}
