
2
xPlaceholder*
shape
:*
dtype0

hiddenTanhx*
T0

yNeghidden*
T0"ª