"""The first words of requests, for a model to finish. They are model-written."""

_CHAT = """
What is|What are the main|What is the difference between|What would happen if|What should I|Why do|Why is
How do I|How does|How can I|How would you|Who was|When did|Where can I|Which|Is it true that|Can you help me
Can you explain|Could you recommend|Explain|Explain in simple terms|Describe|Compare|List five|Give me three
Give me some tips for|Tell me about|Suggest|Plan a|I am|I'm trying to|I need advice on|I have a|My friend
Write a short story about|Write a poem about|Write an email to|Write a paragraph about|Write a
Summarize this text:|Rewrite this sentence:|Translate|Correct the grammar:|Imagine you are|Hi|In the
"""
_CODE = """
Write a Python function that|Write a Python function to|Write a Python program that|Write a Python class
Write a function that returns|Write a JavaScript function that|Write a SQL query|Write a bash script that
Write a C++ program|Write a Java method|Implement|Create a function that|In Python, how do I|Given a list of
Given a string|Fix the bug in this code:|What does this code do?|Write a unit test for
"""
_ARITHMETIC = """
What is 1|What is 2|What is 4|What is 7|What is the sum of|Calculate|Calculate the|Compute|Solve for x:|Solve
Find the|Simplify|How many|If a|A store sells|A train travels|A rectangle has|There are|Tom has|Maria buys
A farmer has|Convert|Multiply|Divide
"""

OPENINGS = [
    opening for line in (_CHAT + _CODE + _ARITHMETIC).splitlines() if line for opening in line.split("|")
]
